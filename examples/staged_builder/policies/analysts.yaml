tenant: analysts
allow: {models: [fast, strong], graphs: [builder]}
budget: {run: 0.50}
