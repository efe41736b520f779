"""Models of text, as the clients of OpenAI, Cohere and Jina call them."""
