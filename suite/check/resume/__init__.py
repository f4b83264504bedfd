"""Judges a resume: `facts` are measured, `rules` decide, and `messages` word the verdict."""
