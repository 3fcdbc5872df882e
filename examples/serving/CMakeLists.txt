# The serving examples.
