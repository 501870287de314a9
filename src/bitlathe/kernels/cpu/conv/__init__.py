"""Convolutions. A thread takes a *box* of output pixels at a time, and copies the inputs that they
read into its *window*: padded and channels-last, however the image lies in memory.

    tiling   cuts the output into boxes      slots    names what the argument block holds
    binding  makes the steps                 frame    reads that block, and hands out the boxes
    window   fills a window                  output   runs the epilogue and stores a box's results
    images   tells floats from int8 codes

Each kernel multiplies a window by the filter in its own way: `patches`, `in_bytes`, `winograd` and
`narrow` for quantized filters, and `direct` and `paired` for the plain ones of `conv2d`.
"""
