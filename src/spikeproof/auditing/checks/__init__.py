"""The audit's checks of its own result, and what it does when one fails."""
