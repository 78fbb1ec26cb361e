"""The public calls that answer one question, and the checks that come before sampling."""
