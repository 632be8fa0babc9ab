upstreams:
  openai: {base_url: "${OPENAI_BASE_URL:-https://api.openai.com/v1}", api_key: "${OPENAI_API_KEY}"}
models:
  fast: {upstream: openai, model: gpt-4o-mini, price: {input: 0.15, output: 0.60}, max_output: 500}
agents:
  triage: {url: "http://127.0.0.1:9001"}
  billing: {url: "http://127.0.0.1:9002"}
  writer: {url: "http://127.0.0.1:9003"}
