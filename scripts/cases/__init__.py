"""The operator cases that make_cases.py writes."""
