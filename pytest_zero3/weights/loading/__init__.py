"""What transformers and peft would do with a checkpoint, asked of the installed releases.

Models are built on the meta device, so no weight is allocated or read. Only the loading side of
each library decides a verdict, as its saver is under test. They are imported inside functions.
"""
