"""From token ids to token ids: scheduling, the model step and sampling."""
