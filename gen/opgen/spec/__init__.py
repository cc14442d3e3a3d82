"""Specs: from YAML text to frozen, checked objects that remember where they were written."""
