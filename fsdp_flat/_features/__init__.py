"""Work on a model between passes."""
