"""Writing tokens with a traced language model, over a KV cache of our own. Knows no library.

    cache      one sequence's keys and values, in pages that it may share with others
    sequence   its tokens, and the logits that have been computed ahead for it
    decoder    one *pass* of the model over the unread tokens of many sequences
    batch      the token loop, which *jobs* join and leave
    sampling   the job of greedy search and sampling
    beams      the job of beam search
    scores     temperature, top-p, penalties and the like, and drawing a token
    drafts     guessing the next tokens, so that one pass can yield several
    prefixes   the caches of recent texts, for requests that start as they did
    assistant  guessing them with a smaller model

Speculation only computes logits ahead of time. A job never sees a draft: it chooses each token
from the same logits, with the same random numbers, as it would without.
"""
