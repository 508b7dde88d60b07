"""An HTTP server with the interfaces of OpenAI and of text-embeddings-inference."""
