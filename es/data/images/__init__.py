"""Folders of images, with a sub-folder for each class."""
