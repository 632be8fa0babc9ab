tenant: shop
allow: {models: [fast], graphs: [orders]}
budget: {run: 0.05}
pii: {upstream: reversible}
