"""Seeding, and stacked generators. Every copy of the package needs this folder."""
