// Asks llama.cpp's library what its programs do not print. llama_cpp.py compiles and runs this.
//
//   probe tokens MODEL ADD_SPECIAL   texts on stdin, each ended by a zero byte; a line of ids for each
//   probe stops MODEL                the ids that end generation
//   probe logits MODEL [LORA]        int32 ids on stdin; float32 logits of every position

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST (1 << 22)

static char input[MOST];
static llama_token ids[MOST];

static int print_tokens(const struct llama_vocab *vocab, size_t size, bool add_special) {
    for (char *text = input; text < input + size; text += strlen(text) + 1) {
        int count = llama_tokenize(vocab, text, strlen(text), ids, MOST, add_special, true);
        for (int at = 0; at < count; at++) printf("%d ", ids[at]);
        printf("\n");
    }
    return 0;
}

static int print_stops(const struct llama_vocab *vocab) {
    for (int id = 0; id < llama_vocab_n_tokens(vocab); id++)
        if (llama_vocab_is_eog(vocab, id)) printf("%d ", id);
    return 0;
}

static int write_logits(struct llama_model *model, int count, const char *lora) {
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = count;
    settings.n_threads = settings.n_threads_batch = 1;
    // By default, attention rounds to 16 bits.
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 1;
    if (lora) {
        float scale = 1;
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, lora);
        if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale)) return 1;
    }
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    memcpy(batch.token, input, count * sizeof(llama_token));
    for (int at = 0; at < count; at++) {
        batch.pos[at] = at;
        batch.n_seq_id[at] = 1;
        batch.seq_id[at][0] = 0;
        batch.logits[at] = true;
    }
    if (llama_decode(context, batch)) return 1;
    size_t width = llama_vocab_n_tokens(llama_model_get_vocab(model));
    fwrite(llama_get_logits(context), sizeof(float), count * width, stdout);
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    size_t size = fread(input, 1, MOST - 1, stdin);
    llama_backend_init();
    ggml_backend_dev_t no_gpus[] = {NULL};
    struct llama_model_params settings = llama_model_default_params();
    settings.devices = no_gpus;
    settings.vocab_only = strcmp(argv[1], "logits") != 0;
    struct llama_model *model = llama_model_load_from_file(argv[2], settings);
    if (!model) return 1;
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    if (!strcmp(argv[1], "tokens")) return print_tokens(vocab, size, atoi(argv[3]));
    if (!strcmp(argv[1], "stops")) return print_stops(vocab);
    return write_logits(model, size / sizeof(llama_token), argv[3]);
}
