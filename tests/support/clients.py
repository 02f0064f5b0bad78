def openai_client(server, *, strict=True):
    """With `strict`, every reply is validated against the openai package's own types."""
    import openai

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=strict)
