"""The callbacks of `recorder.integrations`, also for a program that has a `recorder.py` of its own."""
