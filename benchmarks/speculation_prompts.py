"""The twenty prompts of the speculation benchmark. They were fixed before any tuning: do not change them."""

EDITING = (
    "Fix the spelling mistakes in this text. Reply with the corrected text only.\n\n"
    "The libary opens at nine in the morning and closes at six in the evening. Members may borrow up to five "
    "books at a time, and must return them within three weeks. Late returns are charged a small fee, wich "
    "pays for new books.",
    "Replace Tuesday with Thursday in this message. Reply with the new message only.\n\n"
    "Dear all, our next meeting is on Tuesday at ten, in the small room on the second floor. Please bring "
    "your notes from last week. If you cannot come on Tuesday, let me know before the weekend.",
    "Correct the grammar in this text. Reply with the corrected text only.\n\n"
    "My brother and I goes to the market every Saturday. We usually buy fresh bread, a few apples and some "
    "cheese for lunch. Last week the stalls was closed because of the storm, so we stayed at home and baked "
    "a cake instead.",
    "Rename the variable total to result in this function. Reply with the code only.\n\n"
    "def sum_of_squares(numbers):\n    total = 0\n    for number in numbers:\n        if number > 0:\n"
    "            total += number * number\n    return total",
    'Change the port to 9090 in this JSON. Reply with the JSON only.\n\n{\n  "name": "inventory",\n'
    '  "host": "localhost",\n  "port": 8080,\n  "debug": false,\n  "retries": 3,\n  "log_level": "info"\n}',
    "Change the name Anna to Maria in this text. Reply with the new text only.\n\n"
    "Anna moved to the coast last spring and opened a small bakery near the harbour. Every morning she gets "
    "up at four to light the ovens. The fishermen are her first customers, and Anna knows all of them by "
    "name.",
    "Fix the typos in this review. Reply with the corrected review only.\n\n"
    "I recieved the kettle two days after ordering it. It boils a full litre in about three minutes and is "
    "much quieter than my old one. The handle stays cool, but the lid is definately a little hard to open.",
    "Add butter to the end of this shopping list. Reply with the whole list only.\n\n"
    "- two loaves of brown bread\n- six large eggs\n- one litre of whole milk\n- a bag of red onions\n"
    "- three tins of chopped tomatoes\n- a jar of strawberry jam",
    "Correct the punctuation in this text. Reply with the corrected text only.\n\n"
    "The train to the airport leaves every twenty minutes from platform two The journey takes about half an "
    "hour. Tickets can be bought at the station or online, but they cant be bought on the train",
    "Change the limit from 10 to 25 in this query. Reply with the query only.\n\n"
    "SELECT customers.name, SUM(orders.amount) AS spent\nFROM customers\n"
    "JOIN orders ON orders.customer_id = customers.id\nGROUP BY customers.name\nORDER BY spent DESC\n"
    "LIMIT 10;",
)

CHAT = (
    "Why is the sky blue? Keep it short.",
    "What is the difference between a virus and a bacterium? Answer in two sentences.",
    "Give me one tip for sleeping better.",
    "Who was Marie Curie? Answer briefly.",
    "Write a short thank-you note to a neighbour who watered my plants.",
    "What does a compiler do? Answer in two sentences.",
    "I have a job interview tomorrow and feel nervous. Say something encouraging.",
    "Suggest a quick dinner that I can make with eggs and rice, in two sentences.",
    "Explain inflation to a child in two sentences.",
    "What is the capital of Japan, and what is it known for?",
)
