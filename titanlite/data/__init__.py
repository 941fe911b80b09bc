"""From a job's data to its batches.

`reading/` turns files into rows, and `examples/` tokenizes rows into examples. The modules here
cache or stream the examples, pack them into sequences of `seq_len` tokens, and batch those.
`task.py` decides whether a row is text to predict, a pair, a KTO row or a labelled text.
"""
