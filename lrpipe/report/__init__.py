"""Results for people: terminal text and the HTML report."""
