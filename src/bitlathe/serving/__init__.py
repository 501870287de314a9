"""A model at work on text requests, for `bitlathe chat` and `bitlathe serve`.

settings   how a request wants its tokens chosen
answer     one request's text as it grows, and where it stops
writer     answers many requests at once, and remembers their prefixes
api/       OpenAI's HTTP interface. Only this needs the `serve` extra
"""
