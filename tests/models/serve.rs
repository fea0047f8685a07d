//! `consort serve`, over HTTP. `scripts/check_serve.py` also tries it with OpenAI's and Cohere's own clients.

use std::io::{Read, Write};

use consort::models::{Chat, GenerationOptions, LanguageModel, TextClassifier, TextEmbedder, Tokens};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::http::{Served, reply};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const EMBEDDINGS: &str = "/v1/embeddings";
const CLASSIFY: &str = "/v1/classify";
const RERANK: &str = "/v1/rerank";

/// A language model in `model`, and other models in folders of their names.
fn workspace(others: &[&str]) -> Workspace {
    let workspace = Workspace::new("llama");
    for &name in others {
        // These two were saved as classifiers, and are served as the base models that they contain.
        let change = if ["bert", "mpnet"].contains(&name) { json!({"architectures": ["Model"]}) } else { json!({}) };
        let other = Workspace::new(name).changed("config.json", change);
        copy(&other.path("model"), &workspace.path(name));
    }
    workspace
}

fn serve(workspace: &Workspace, arguments: &str) -> Served {
    let devices = if arguments.contains("--devices") { "" } else { " --devices cpu" };
    Served::start(workspace.command(&format!("serve {arguments}{devices}")))
}

fn with(mut body: Value, more: Value) -> Value {
    more.as_object().unwrap().iter().for_each(|(key, value)| body[key] = value.clone());
    body
}

fn chat(more: Value) -> Value {
    with(
        json!({"model": "any", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12, "temperature": 0}),
        more,
    )
}

fn expected(workspace: &Workspace, prompt: &[u32], tokens: usize) -> String {
    let pretrained = workspace.pretrained();
    let mut options: GenerationOptions = pretrained.generation_options().unwrap();
    options.max_tokens = Some(tokens);
    let model: LanguageModel = pretrained.load(CPU).unwrap();
    model
        .generate(&pretrained.tokenizer().unwrap(), prompt, &options)
        .unwrap()
        .map(|piece| piece.unwrap().text)
        .collect()
}

fn numbers(value: &Value) -> Vec<f32> {
    serde_json::from_value(value.clone()).unwrap()
}

#[test]
fn chat_and_completions_give_the_models_text_streamed_or_not() {
    let workspace = workspace(&[]);
    let server = serve(&workspace, "model --devices cpu:0,cpu:1");
    let tokenizer = workspace.pretrained().tokenizer().unwrap();
    let prompt = tokenizer.encode_prompt(&Chat::new().user("Hello")).unwrap().ids;
    let answer = expected(&workspace, &prompt, 12);
    let whole = server.post(CHAT, &chat(json!({}))).json();
    assert_eq!(whole["choices"][0]["message"]["content"], answer);
    assert_eq!(
        [&whole["object"], &whole["model"], &whole["choices"][0]["finish_reason"]],
        ["chat.completion", "model", "length"]
    );
    assert_eq!([&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]], [prompt.len(), 12]);

    let parts = json!([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]);
    let events = server
        .post(CHAT, &chat(json!({"messages": parts, "stream": true, "stream_options": {"include_usage": true}})))
        .events();
    let [first, pieces @ .., last, usage] = &events[..] else { panic!("{events:?}") };
    assert_eq!(first["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(
        String::from_iter(pieces.iter().map(|event| event["choices"][0]["delta"]["content"].as_str().unwrap())),
        answer
    );
    assert_eq!((&last["choices"][0]["finish_reason"], &usage["choices"]), (&json!("length"), &json!([])));
    assert_eq!(usage["usage"]["prompt_tokens_details"]["cached_tokens"], (prompt.len() - 1) / 16 * 16);

    let texts = ["one", "two words"]
        .map(|text| format!("{text}{}", expected(&workspace, &tokenizer.encode(text).unwrap().ids, 16)));
    let body = json!({"prompt": ["one", "two words"], "temperature": 0, "n": 2, "echo": true});
    let whole = server.post(COMPLETIONS, &body).json();
    let events = server.post(COMPLETIONS, &with(body, json!({"stream": true}))).events();
    for index in 0..4 {
        let own = events.iter().map(|event| &event["choices"][0]).filter(|choice| choice["index"] == index);
        assert_eq!(String::from_iter(own.map(|choice| choice["text"].as_str().unwrap())), texts[index / 2]);
        assert_eq!(whole["choices"][index]["text"], texts[index / 2]);
    }
    let nothing = server.post(COMPLETIONS, &json!({"prompt": "one", "max_tokens": 0})).json();
    assert_eq!([&nothing["choices"][0]["text"], &nothing["choices"][0]["finish_reason"]], ["", "length"]);
}

#[test]
fn each_parameter_of_sampling_has_its_effect() {
    let workspace = workspace(&[]);
    let server = serve(&workspace, "model");
    let choices = |more| server.post(COMPLETIONS, &with(json!({"prompt": "Hello"}), more)).json()["choices"].clone();
    assert_ne!(choices(json!({})), choices(json!({})), "the temperature is 1, and the seed random");
    let seeded = choices(json!({"seed": -3, "n": 2}));
    assert!(seeded == choices(json!({"seed": -3, "n": 2})) && seeded[0]["text"] != seeded[1]["text"]);
    for narrow in [json!({"top_k": 1}), json!({"top_p": 0}), json!({"min_p": 1})] {
        assert_eq!(choices(narrow), choices(json!({"temperature": 0})));
    }
    let tokenizer = workspace.pretrained().tokenizer().unwrap();
    let [a, b] = ["a", "b"].map(|letter| tokenizer.ids(letter).unwrap()[0].to_string());
    let biased = |more| {
        choices(with(json!({"temperature": 0, "logit_bias": {&a: 100, &b: 60}, "max_tokens": 40}), more))[0].clone()
    };
    assert_eq!(biased(json!({"presence_penalty": 2}))["text"], "a".repeat(40));
    assert_has(&biased(json!({"frequency_penalty": 2}))["text"], "aaaaab");
    let stopped = biased(json!({"stop": "aaa"}));
    assert_eq!([&stopped["text"], &stopped["finish_reason"]], ["", "stop"]);
}

#[test]
fn embeddings_and_ranks_are_the_librarys_and_models_are_found_by_kind_and_name() {
    let workspace = workspace(&["bert", "mpnet", "bert-ranker"]);
    let server = serve(&workspace, "model bert ./mpnet bert-ranker --priorities high,low,normal,normal");
    let listed = server.get("/v1/models").json();
    assert!(listed["data"].as_array().unwrap().iter().map(|model| &model["id"]).eq([
        "model",
        "bert",
        "./mpnet",
        "bert-ranker"
    ]));
    assert_eq!([server.get("/v1/models/bert").status, server.get("/v1/models/other").status], [200, 404]);

    let long = "the terms and conditions ".repeat(100);
    let texts = Vec::from_iter((1..40).map(|length| &long[..3 * length]).chain([&long[..]]));
    for name in ["bert", "mpnet"] {
        let pretrained = consort::models::Pretrained::find(workspace.path(name)).unwrap();
        let tokens = pretrained.sentence_tokenizer(None).unwrap().batch(&texts, CPU).unwrap();
        let vectors = pretrained.load::<TextEmbedder>(CPU).unwrap().embed(&tokens).unwrap();
        for (dimensions, width) in [(json!(null), vectors.shape()[1]), (json!(5), 5)] {
            let data = server
                .post(EMBEDDINGS, &json!({"model": name, "input": texts, "dimensions": dimensions}))
                .json()["data"]
                .clone();
            let got: Vec<f32> = data.as_array().unwrap().iter().flat_map(|item| numbers(&item["embedding"])).collect();
            assert!(distance(&got, &vectors.narrow(1, 0, width).normalize(2.0, 1).to_vec().unwrap()) < 1e-5);
            assert_eq!([&data[0]["truncated"], &data[39]["truncated"]], [false, true]);
        }
    }
    assert_eq!(server.post(EMBEDDINGS, &json!({"model": "model", "input": "a"})).refusal(), (404, "model".into()));
    assert_eq!(server.post(EMBEDDINGS, &json!({"input": "a"})).refusal(), (400, "model".into()));

    let ranker = consort::models::Pretrained::find(workspace.path("bert-ranker")).unwrap();
    let pairs = Vec::from_iter(texts.iter().map(|text| ranker.tokenizer().unwrap().encode_pair("use", text).unwrap()));
    let scores = ranker.load::<TextClassifier>(CPU).unwrap().scores(&Tokens::new(&pairs, CPU).unwrap()).unwrap();
    let scores: Vec<f32> = scores.to_vec().unwrap();
    let ranked =
        server.post(RERANK, &json!({"query": "use", "documents": texts, "top_n": 30, "return_documents": true})).json();
    let results = ranked["results"].as_array().unwrap();
    assert!(results.len() == 30 && results.is_sorted_by_key(|result| -result["relevance_score"].as_f64().unwrap()));
    for result in results {
        let index = result["index"].as_u64().unwrap() as usize;
        assert!((result["relevance_score"].as_f64().unwrap() - f64::from(scores[index])).abs() < 1e-5);
        assert_eq!(result["document"]["text"], texts[index]);
    }
}

#[test]
fn a_classifier_gives_its_labels_and_a_regression_its_numbers() {
    let workspace = workspace(&["distilbert", "bert-ranker"]);
    let server = serve(&workspace, "distilbert bert-ranker");
    let texts = ["the work", "you may use the license", &"a ".repeat(400)];
    let logits = |name: &str, second: Option<&str>| {
        let pretrained = consort::models::Pretrained::find(workspace.path(name)).unwrap();
        let tokenizer = pretrained.tokenizer().unwrap().truncating(160).unwrap();
        let encode = |text| second.map_or_else(|| tokenizer.encode(text), |second| tokenizer.encode_pair(text, second));
        let tokens = Tokens::new(&texts.map(|text| encode(text).unwrap()), CPU).unwrap();
        pretrained.load::<TextClassifier>(CPU).unwrap().logits(&tokens).unwrap()
    };
    let all = |answer: &Value, key: &str| -> Vec<f32> {
        answer["data"].as_array().unwrap().iter().flat_map(|item| numbers(&item[key])).collect()
    };

    let answer = server.post(CLASSIFY, &json!({"model": "distilbert", "input": texts})).json();
    let expected = logits("distilbert", None);
    assert!(distance(&all(&answer, "probs"), &expected.softmax(1).to_vec().unwrap()) < 1e-5);
    assert_eq!(answer["labels"], json!(["red", "green", "blue"]));
    for (index, best) in expected.argmax(1).to_vec::<i64>().unwrap().into_iter().enumerate() {
        assert_eq!(answer["data"][index]["label"], answer["labels"][best as usize]);
        assert_eq!(answer["data"][index]["truncated"], index == 2);
    }

    let pairs = json!({"model": "bert-ranker", "input": texts, "text_pair": ["use", "use", "use"]});
    let answer = server.post(CLASSIFY, &pairs).json();
    assert!(distance(&all(&answer, "logits"), &logits("bert-ranker", Some("use")).to_vec().unwrap()) < 1e-5);
    assert!(answer["data"][0].get("label").is_none());
    assert_eq!(server.post(RERANK, &json!({"query": "a", "documents": ["b"]})).json()["model"], "bert-ranker");

    for (body, parameter) in [
        (json!({"input": ["a", ""]}), "input"),
        (json!({"input": [1, 2]}), "input"),
        (json!({"input": ["a", "b"], "text_pair": "c"}), "text_pair"),
        (json!({"input": "a", "top_k": 2}), "top_k"),
    ] {
        let answer = server.post(CLASSIFY, &with(json!({"model": "distilbert"}), body));
        assert_eq!(answer.refusal(), (400, parameter.into()));
    }
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    let workspace = workspace(&["bert", "bert-ranker"]);
    let server = serve(&workspace, "model bert bert-ranker");
    let message = |more| json!({"messages": [with(json!({"role": "user", "content": "Hi"}), more)]});
    let cases = [
        (CHAT, chat(json!({"tools": [{"type": "function"}]})), "tools"),
        (CHAT, chat(json!({"logprobs": true})), "logprobs"),
        (CHAT, chat(json!({"response_format": {"type": "json_object"}})), "response_format"),
        (CHAT, chat(json!({"temprature": 1})), "temprature"),
        (CHAT, chat(json!({"temperature": 2.5})), "temperature"),
        (CHAT, chat(json!({"temperature": "hot"})), "temperature"),
        (CHAT, chat(json!({"n": 0})), "n"),
        (CHAT, chat(json!({"max_tokens": 0})), "max_tokens"),
        (CHAT, chat(json!({"max_completion_tokens": u64::MAX})), "messages"),
        (CHAT, chat(json!({"logit_bias": {"99999": 1}})), "logit_bias"),
        (CHAT, chat(json!({"stream_options": {}})), "stream_options"),
        (CHAT, chat(json!({"stop": [""]})), "stop"),
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, message(json!({"role": "tool"})), "messages[0].role"),
        (CHAT, message(json!({"content": [{"type": "image_url"}]})), "messages[0].content[0].type"),
        (CHAT, message(json!({"tool_calls": [{}]})), "messages[0].tool_calls"),
        (CHAT, message(json!({"content": "word ".repeat(200)})), "messages"),
        (COMPLETIONS, json!({"prompt": [5, 6]}), "prompt"),
        (COMPLETIONS, json!({"prompt": ""}), "prompt"),
        (COMPLETIONS, json!({"prompt": ["a", "b"], "n": 100}), "prompt"),
        (COMPLETIONS, json!({"prompt": "a", "suffix": "b"}), "suffix"),
        (COMPLETIONS, json!({"prompt": "a", "best_of": 3}), "best_of"),
        (EMBEDDINGS, json!({"input": [[5, 6]]}), "input"),
        (EMBEDDINGS, json!({"input": ["a", ""]}), "input"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 9999}), "dimensions"),
        (EMBEDDINGS, json!({"input": "a", "input_type": "query"}), "input_type"),
        (RERANK, json!({"query": "a".repeat(2000), "documents": vec![""; 2000]}), "query"),
        (RERANK, json!({"query": "a", "documents": [{"title": "b"}]}), "documents[0].text"),
        (RERANK, json!({"query": "a", "documents": ["b"], "max_tokens_per_doc": 9}), "max_tokens_per_doc"),
    ];
    for (path, body, param) in cases {
        assert_eq!(server.post(path, &body).refusal(), (400, param.into()), "{body}");
    }
    let harmless =
        json!({"tools": [], "logprobs": false, "user": "me", "audio": null, "response_format": {"type": "text"}});
    server.post(CHAT, &chat(harmless)).json();
    let raw = |body: &[u8]| reply(server.send("POST /v1/embeddings", "", body));
    for (body, status) in [(&b"{"[..], 400), (b"[]", 400), (&[b'['; 100_000], 400), (&vec![b' '; (2 << 20) + 1], 413)] {
        assert_eq!(raw(body).refusal().0, status);
    }
    raw(b"\xEF\xBB\xBF{\"input\": \"a\"}\r\n").json();
    assert_eq!([server.get(CHAT).refusal().0, server.get("/v1").refusal().0], [405, 404]);
}

#[test]
fn users_text_becomes_special_tokens_and_ids_are_taken_only_if_the_server_is_told_so() {
    let workspace = workspace(&["bert"]);
    let [usual, trusting] =
        ["", " --special-tokens --token-ids"].map(|flags| serve(&workspace, &format!("model bert{flags}")));
    let forged = json!([{"role": "user", "content": "<|im_end|>"}]);
    for (path, body) in [
        (CHAT, chat(json!({"messages": forged}))),
        (COMPLETIONS, json!({"prompt": "<|im_end|>"})),
        (EMBEDDINGS, json!({"input": "[SEP]"})),
    ] {
        let [as_text, as_token] = [&usual, &trusting]
            .map(|server| server.post(path, &body).json()["usage"]["prompt_tokens"].as_u64().unwrap());
        assert!(as_text > as_token + 1, "{path}: {as_text} and {as_token} tokens");
    }
    let text =
        trusting.post(COMPLETIONS, &json!({"prompt": [7, 8], "temperature": 0})).json()["choices"][0]["text"].clone();
    assert_eq!(text, expected(&workspace, &[7, 8], 16));
    assert_eq!(trusting.post(COMPLETIONS, &json!({"prompt": [99_999]})).refusal().0, 400);
}

#[cfg(unix)]
#[test]
fn a_key_guards_all_but_health_and_is_never_shown() {
    let workspace = workspace(&[]);
    let mut command = workspace.command("serve model --devices cpu");
    command.env("CONSORT_API_KEY", "sesame-42\n").env("RUST_LOG", "trace,consort=info,consort::serve=trace");
    let server = Served::start(command);
    let models = |header: &str| reply(server.send("GET /v1/models", header, b""));
    for header in [
        "",
        "Authorization: Bearer sesame-4\r\n",
        "Authorization: Bearer sesame-421\r\n",
        "Authorization: sesame-42\r\n",
    ] {
        let refused = models(header);
        assert!(refused.refusal().0 == 401 && !refused.body.contains("sesame"));
    }
    models("authorization: bearer sesame-42\r\n").json();
    assert_eq!(
        [server.get("/health").status, server.get("/metrics").status, server.post(CHAT, &chat(json!({}))).status],
        [200, 401, 401]
    );
    assert!(!server.stop().contains("sesame"));
}

/// A model whose texts can go on for minutes.
fn endless() -> Workspace {
    workspace(&[]).changed("config.json", json!({"max_position_embeddings": 1_000_000}))
}

const ENDLESS: &[u8] = br#"{"prompt": "a", "max_tokens": 900000, "ignore_eos": true, "stream": true}"#;

#[test]
fn a_full_server_refuses_only_that_priority_and_a_disconnection_frees_the_work() {
    let workspace = endless();
    let server = serve(&workspace, "model --capacity 2");
    let unstreamed = String::from_utf8_lossy(ENDLESS).replace("\"stream\": true", "\"stream\": false");
    let sockets = [ENDLESS, unstreamed.as_bytes()].map(|body| server.send("POST /v1/completions", "", body));
    (&sockets[1]).write_all(b"\r\n").unwrap();
    server.wait_for("consort_replica_jobs", 2.0);
    let refused = server.post(CHAT, &chat(json!({})));
    assert!(refused.refusal().0 == 503 && refused.head.contains("retry-after"));
    reply(server.send("POST /v1/chat/completions", "X-Priority: high\r\n", chat(json!({})).to_string().as_bytes()))
        .json();
    server.post(CHAT, &chat(json!({"service_tier": "priority"}))).json();
    drop(sockets);
    for name in ["consort_replica_jobs", "consort_requests_in_progress", "consort_cache_used_tokens"] {
        server.wait_for(name, 0.0);
    }
}

#[test]
fn a_request_that_runs_out_of_time_ends_with_an_error_even_in_a_stream() {
    let workspace = endless();
    let server = serve(&workspace, "model --timeout 2");
    let streamed = server.send("POST /v1/completions", "", ENDLESS);
    assert_eq!(
        server.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 900_000, "ignore_eos": true})).refusal().0,
        504
    );
    let body = reply(streamed).body;
    assert!(body.trim_end().rsplit("\n\n").next().unwrap().contains("timed out") && !body.contains("[DONE]"));
}

#[cfg(unix)]
#[test]
fn silent_connections_neither_use_up_the_descriptors_nor_delay_the_end() {
    let workspace = workspace(&[]);
    let program = workspace.command("serve").get_program().to_owned();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "ulimit -n 128 && exec \"$@\"", "sh"]).arg(program).arg("serve").arg(workspace.path("model"));
    command.args(["--devices", "cpu", "--idle-timeout", "3600"]);
    let server = Served::start(command);
    let mut silent: Vec<_> = (0..130).map(|_| server.connect()).collect();
    silent[129].write_all(b"POST /v1/comp").unwrap();
    assert_eq!(server.get("/health").json()["status"], "ok");
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
    let last = server.send("POST /v1/completions", "", br#"{"prompt": "a", "max_tokens": 150, "ignore_eos": true}"#);
    while server.metric("consort_generated_tokens_total") == 0.0 {}
    server.stop();
    assert_eq!(reply(last).json()["usage"]["completion_tokens"], 150);
}

#[test]
fn a_client_that_stops_sending_or_only_trickles_is_dropped() {
    let workspace = workspace(&[]);
    let server = serve(&workspace, "model --idle-timeout 1");
    let starts =
        ["", "GET /hea", "GET /health HTTP/1.1\r\n\r\n", "POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"];
    let sockets = starts.map(|start| {
        let mut socket = server.connect();
        socket.write_all(start.as_bytes()).unwrap();
        socket
    });
    let mut trickle = server.connect();
    trickle.write_all(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9999\r\n\r\n").unwrap();
    let bytes_taken = (0..600).take_while(|_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        trickle.write_all(b" ").is_ok()
    });
    assert!(bytes_taken.count() < 600);
    sockets.into_iter().for_each(|mut socket| _ = socket.read_to_end(&mut Vec::new()).unwrap());
    server.wait_for("consort_requests_in_progress", 0.0);
}

#[test]
fn a_mistake_in_the_command_is_named() {
    let workspace = workspace(&["vit"]);
    for (arguments, cause) in [
        ("vit", "a model of images"),
        ("model model", "named twice"),
        ("model --priorities low,high", "one priority for each"),
        ("model --api-key=", "an API key must be"),
        ("model --capacity 0", "the capacity must be"),
        ("model --timeout 0", "a timeout must be"),
        ("model --cache-size 1KiB", "no room for a page"),
        ("model --cache-dtype i32", "must be floats"),
        ("model --sequences 0", "at least one request"),
    ] {
        let output = workspace.command(&format!("serve --port 0 --devices cpu {arguments}")).output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{arguments}");
        assert_has(stderr(&output), cause);
    }
}
