tools:
  - class_name: answer_checker.Checker
    config: {type: native, penalty: -0.5}
    tool_schema:
      type: function
      function:
        name: check
        description: Say whether an answer is right.
        parameters: {type: object, properties: {answer: {type: string}}, required: [answer]}
