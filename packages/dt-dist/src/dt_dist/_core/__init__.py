"""Process groups, checked collectives and DDP. Every copy of the package needs this folder."""
