team:
  type: choice
  instructions: Which team should handle this message?
  criteria:
    shipping: late, lost or damaged parcels
    billing: charges, invoices and refunds
    technical: bugs and login problems
unhappy:
  type: noul
  instructions: Is the customer unhappy?
urgency:
  type: score
  instructions: How urgent is this message?
  criteria: [can wait, this week, today]
