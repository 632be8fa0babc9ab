tenant: shop
allow: {models: [fast], graphs: [support]}
budget: {run: 0.05}
pii: {upstream: reversible}
state: {read: [handovers], write: [handovers]}
