"""Speakers' folders, Kaldi's lists and trial lists."""
