data: data
tiktoken: false
upstreams:
  main: {base_url: "http://models.invalid/v1", api_key: sk-not-a-real-key, retries: 0}
models:
  fast: {upstream: main, model: small-1, price: {input: 1, output: 2}}
graphs:
  refund: {python: "refund_flow:graph"}
  support:
    supervisor:
      model: fast
      members:
        shipping: {description: Where a parcel is, model: fast, instruction: Answer briefly.}
        refunds: {description: Money back, model: fast, instruction: Be exact., approval: true}
