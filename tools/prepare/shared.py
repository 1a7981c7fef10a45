"""The examples' reader decides here too what is junk, an image, a split and the hold-out."""

from ..isolation import example_module

image_files = example_module("imagenet_elastic", "image_files")
SUFFIXES, fold = image_files.SUFFIXES, image_files.fold
is_junk, split_named = image_files.is_junk, image_files.split_named
