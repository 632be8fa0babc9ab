"""The whole product on one machine: a customer-service team, a stand-in model, and traffic to report on."""
