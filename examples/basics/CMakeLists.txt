# One short program for each kind of operation.
