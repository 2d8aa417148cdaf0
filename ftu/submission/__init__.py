"""Writing and validating submissions, and recording their leaderboard scores."""
