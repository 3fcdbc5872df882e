# An image with the manyworld package and its command. No image has been built from this file.
#   scripts/wheel && docker build --tag manyworld:1 .
# To add it to an image of yours that has pip: --build-arg BASE=that-image
ARG BASE=python:3.12-slim
FROM $BASE

# --no-index, so that the name can only mean the wheel that was built here.
RUN --mount=source=dist,target=/wheels \
    pip install --no-cache-dir numpy && pip install --no-index --find-links /wheels manyworld
