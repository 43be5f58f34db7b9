"""The forms in which a report is given to people and to other programs."""
