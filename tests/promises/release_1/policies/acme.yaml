tenant: acme
keys:
  - {name: web, sha256: "afacab3575137afa4e00d9cbcafcb14c9ae25f779d964eb0ea5b2c4eb5dfd163"}
  - {name: ops, sha256: "ec77b180285eed30e9eeb27d58b0160dc824a223ae2584e3a3daba4903040228", approver: true}
allow: {models: [fast], graphs: [refund, support]}
budget: {month: 500, run: 0.25}
pii: {upstream: reversible}
state: {read: ["*"], write: ["*"]}
