def vowels(completion, row):
    return 0.1 + 0.35 * sum(letter in "aeiou" for letter in completion)
