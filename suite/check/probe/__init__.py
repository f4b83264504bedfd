"""What runs inside the user's trainer.

It needs the standard library and NumPy. It uses a framework only if the trainer has imported it,
draws no random number, writes to no tensor and calls no collective.
"""
