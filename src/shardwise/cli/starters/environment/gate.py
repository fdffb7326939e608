"""An environment: each episode makes one, which opens the conversation and answers every reply."""


class PasswordGate:
    """Opens for the password, and gives a second try for half the reward."""

    def reset(self, row: dict[str, str]) -> str:
        self.password, self.tries = row["password"], 0
        return f"The password is {self.password}. What is the password?"

    def step(self, message: dict[str, str]) -> tuple[str, float, bool]:
        """Returns what the model is told, its reward, and whether the episode is over."""
        self.tries += 1
        if self.password in message["content"].lower():
            return "The gate opens.", 1 / self.tries, True
        return "That was not it. Say the password.", 0.0, self.tries == 2
