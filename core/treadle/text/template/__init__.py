"""What a chat template can show and how its model writes, and conversations made to fit it."""
