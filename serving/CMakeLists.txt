# Replica pools and pipelines, on the public API alone.
