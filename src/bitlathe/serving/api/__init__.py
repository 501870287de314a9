"""OpenAI's HTTP interface to one model.

    app           the routes, the key, and running the server
    requests      reading a request within the limits, and refusing it in OpenAI's shape
    model_thread  the model stays on the thread that loaded it
    schemas       what each request may hold
    completions   /v1/chat/completions and /v1/completions
    encoders      /v1/embeddings and /v1/rerank
    speech        /v1/audio/transcriptions

No request can name a file, an address or another model: there is no code here that would open one.
"""
