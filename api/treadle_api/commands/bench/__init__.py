"""`treadle bench`: load an OpenAI-compatible server and time its replies."""
