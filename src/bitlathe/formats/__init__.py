"""Number formats, routes and memory layouts as data, with encode, decode, pack and unpack."""
