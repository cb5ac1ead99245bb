description: Model-written instructions, exam questions and sentences, with Python's prose as bulk; nothing to download
sources:
  written-instructions: {dataset: written-instructions}
  written-exam: {dataset: written-exam}
  nightly-text: {dataset: nightly-text}
  python-text: {dataset: python-text}
