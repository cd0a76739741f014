"""What all views depend on: the open runs, background jobs and the theme."""
