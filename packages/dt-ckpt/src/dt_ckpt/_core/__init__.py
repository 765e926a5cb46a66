"""Finding checkpoints by name, hashing, and atomic files. Every copy of the package needs this folder."""
