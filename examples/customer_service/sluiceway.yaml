upstreams:
  openai: {base_url: "${OPENAI_BASE_URL:-https://api.openai.com/v1}", api_key: "${OPENAI_API_KEY}"}
models:
  fast: {upstream: openai, model: gpt-4o-mini}
graphs:
  support: {python: "team:support"}
