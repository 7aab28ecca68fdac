"""The pool of workers, on Ray or in the calling process, and how rows are batched for it."""
