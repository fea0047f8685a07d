"""The parts of check_page.py."""
