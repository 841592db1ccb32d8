"""The pool's models: which the admin has added, and the reconciler that places them on workers."""
