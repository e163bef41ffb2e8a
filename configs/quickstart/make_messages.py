"""Writes synthetic messages to a cafe: with their topics for the classifier, and with two replies for the reward model.

The last three wordings of each topic are only in the evaluation file, so it cannot be passed by learning them by heart.
Run `python configs/quickstart/make_messages.py` to write the files again.
"""

import csv
import random
from pathlib import Path

HELD_OUT = 3  # wordings of each topic
DRINKS = ["latte", "mocha", "cappuccino", "flat white", "chai", "hot chocolate"]
THINGS = ["umbrella", "scarf", "laptop", "wallet", "jacket", "notebook"]
DAYS = ["Monday", "Tuesday", "Friday", "Saturday", "Sunday"]
OPENINGS = ["", "Hello. ", "Hi there! ", "Good morning. ", "Dear team, "]
ENDINGS = ["", " Thanks.", " Regards, a customer.", " Cheers."]
WORDINGS = {
    "wrong_order": [
        "I asked for a {drink} and got something else.",
        "My {drink} came in the wrong size.",
        "You gave me someone else's {drink} on {day}.",
        "The {drink} that I ordered was missing from the bag.",
        "I wanted my {drink} iced, but it was served hot.",
        "This is not the {drink} I asked for.",
        "I ordered two, and was handed only one {drink}.",
        "On {day} I got a tea instead of my {drink}.",
        "The barista made the wrong drink when I ordered a {drink}.",
        "I asked for a large {drink}, but was given a small.",
    ],
    "slow_service": [
        "I waited twenty minutes for a {drink}.",
        "The queue on {day} hardly moved.",
        "Why does one {drink} take so long?",
        "Nobody came to our table for half an hour.",
        "Service was so slow on {day} that I missed my train.",
        "It took ages to be served on {day}.",
        "You need more staff, because the line is out of the door.",
        "We had to wait forever for a single {drink}.",
        "My {drink} took a quarter of an hour to arrive.",
        "I stood in line for far too long on {day}.",
    ],
    "billing": [
        "I was charged twice for one {drink}.",
        "The receipt from {day} shows the wrong total.",
        "Can I have a refund for the extra payment?",
        "The {drink} cost more than the menu says.",
        "I got too little change on {day}.",
        "There is a payment on my bank statement that I do not recognise.",
        "Please send an invoice for {day}.",
        "You overcharged me for my {drink}.",
        "The money left my account two times on {day}.",
        "My bill has a {drink} on it that I should not be paying for.",
    ],
    "allergy": [
        "Are there nuts in the {drink}?",
        "I cannot have dairy. Is the {drink} safe?",
        "Which of your cakes are gluten free?",
        "My son is allergic to soy. What can he drink?",
        "Do you have a list of allergens?",
        "Does the syrup in the {drink} contain wheat?",
        "I am lactose intolerant, so what do you suggest?",
        "Is there any egg or peanut in your muffins?",
        "I have a nut allergy. Can I order the {drink}?",
        "Could the {drink} have traces of gluten?",
    ],
    "opening_hours": [
        "When do you open on {day}?",
        "Are you closed on public holidays?",
        "How late can I come in for a {drink}?",
        "What are your hours at the weekend?",
        "Will you be open next {day} evening?",
        "Is the shop shut over Christmas?",
        "How early do you start serving?",
        "What time do you close on {day}?",
        "Can I drop by at six in the morning on {day}?",
        "Are you open all through the summer?",
    ],
    "lost_property": [
        "I left my {thing} at your place on {day}.",
        "Has anyone handed in a {thing}?",
        "I think I forgot my {thing} by the window.",
        "Did you find a {thing} under a table?",
        "I have lost my {thing}, and last had it in your cafe.",
        "Where can I collect the {thing} that you kept for me?",
        "My {thing} may still be on the chair.",
        "Could you check whether my {thing} is behind the counter?",
        "I came home without my {thing} on {day}. Is it with you?",
        "Has my daughter's {thing} turned up?",
    ],
    "praise": [
        "That was the best {drink} I have ever had.",
        "Your staff were so kind on {day}.",
        "I love this place!",
        "Thank you for a wonderful {drink}.",
        "The new barista is excellent.",
        "Five stars, and I will be back on {day}.",
        "What a lovely, cosy cafe.",
        "The {drink} was delicious, well done.",
        "We really enjoyed our visit on {day}.",
        "Great service and a perfect {drink}.",
    ],
    "loyalty_card": [
        "My points from {day} are not in the app.",
        "How many stamps do I need for a free {drink}?",
        "How do I join your rewards scheme?",
        "Can I move my stamps to a new card?",
        "Do loyalty points expire?",
        "The member discount did not work for my {drink}.",
        "I cannot log in to see my rewards.",
        "You forgot to stamp my card on {day}.",
        "Can I spend my points on a {drink}?",
        "What do members get for collecting stamps?",
    ],
}
REPLIES = {
    "wrong_order": ["Sorry, we will make the right drink.", "We mixed up your order, and will remake it."],
    "slow_service": ["Sorry about the long wait.", "We are hiring, so the queue will be shorter."],
    "billing": ["We will check the payment.", "Send us the receipt, and we will correct the bill."],
    "allergy": ["Our staff have a list of allergens.", "We will check the ingredients for you."],
    "opening_hours": ["We are open from seven to six.", "Our opening hours are on the door."],
    "lost_property": ["We will look in our lost property box.", "We found it, so come and collect it."],
    "praise": ["Thank you for your kind words!", "We are glad that you liked it."],
    "loyalty_card": ["Your points are in the rewards app.", "Ten stamps on your card earn a free drink."],
}


def write(part: str, wordings: slice, copies: int) -> None:
    rng = random.Random(0)
    rows = {}  # by message, so that none comes twice
    for topic, own in WORDINGS.items():
        for wording in own[wordings] * copies:
            text = wording.format(drink=rng.choice(DRINKS), thing=rng.choice(THINGS), day=rng.choice(DAYS))
            rows[rng.choice(OPENINGS) + text + rng.choice(ENDINGS)] = topic
    write_csv(f"messages-{part}.csv", [("message", "topic"), *rows.items()])

    pairs = []
    for message, topic in rows.items():
        other = rng.choice([other for other in REPLIES if other != topic])
        pairs.append((message, rng.choice(REPLIES[topic]), rng.choice(REPLIES[other])))
    write_csv(f"replies-{part}.csv", [("message", "fitting", "off_topic"), *pairs])


def write_csv(name: str, rows: list[tuple[str, ...]]) -> None:
    with Path(__file__).with_name(name).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    write("train", slice(-HELD_OUT), copies=8)
    write("eval", slice(-HELD_OUT, None), copies=3)
