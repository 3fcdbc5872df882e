# The manyworld command.
