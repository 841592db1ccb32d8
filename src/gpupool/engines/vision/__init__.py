"""Chat about pictures: the native engine, with a model that reads them."""
