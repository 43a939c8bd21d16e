#include "cache/redis_link.h"

#include <hiredis/hiredis.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <boost/asio/connect.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl/context.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <deque>
#include <new>
#include <optional>
#include <thread>
#include <utility>

#include "base/text.h"
#include "base/units.h"

namespace kcd {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

namespace {

absl::StatusOr<asio::ssl::context> TlsSettingsFor(const RedisAddress& address) try {
  asio::ssl::context settings(asio::ssl::context::tls_client);
  settings.set_verify_mode(asio::ssl::verify_peer);
  if (address.authorities.empty()) {
    settings.set_default_verify_paths();
  } else {
    settings.add_certificate_authority(asio::buffer(address.authorities));
  }
  if (address.identity) {
    settings.use_certificate_chain(asio::buffer(address.identity->chain));
    settings.use_private_key(asio::buffer(address.identity->key), asio::ssl::context::pem);
  }
  return settings;
} catch (const boost::system::system_error& error) {
  return absl::UnavailableError(fmt::format("cannot set up TLS: {}", error.what()));
}

struct Server {
  explicit Server(RedisAddress where) : address(std::move(where)) {
    if (address.tls) tls = TlsSettingsFor(address);
  }

  RedisAddress address;
  absl::StatusOr<asio::ssl::context> tls;
};

}  // namespace

struct RedisThread::Impl {
  explicit Impl(RedisAddress address) : server(std::move(address)) {}

  Server server;
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> work = asio::make_work_guard(context);
  std::thread thread{[this] { context.run(); }};
};

RedisThread::RedisThread(RedisAddress address)
    : impl_(std::make_unique<Impl>(std::move(address))) {}
RedisThread::~RedisThread() { Stop(); }

void RedisThread::Post(std::function<void()> task) { asio::post(impl_->context, std::move(task)); }

void RedisThread::After(std::chrono::nanoseconds delay, std::function<void()> task) {
  const auto timer = std::make_shared<asio::steady_timer>(impl_->context, delay);
  timer->async_wait([timer, task = std::move(task)](error_code) { task(); });
}

void RedisThread::Stop() {
  impl_->context.stop();
  if (impl_->thread.joinable()) impl_->thread.join();
}

namespace {

// Gateways forget a connection that is quiet for a few minutes, and tell neither end.
constexpr int kKeepAliveSeconds = 60;

std::string Format(const std::vector<RedisLink::Command>& commands) {
  std::string bytes;
  for (const RedisLink::Command& command : commands) {
    std::vector<const char*> words;
    std::vector<size_t> lengths;
    for (const std::string_view word : command) {
      words.push_back(word.data());  // NOLINT(bugprone-suspicious-stringview-data-usage)
      lengths.push_back(word.size());
    }
    char* formatted = nullptr;
    const auto length = redisFormatCommandArgv(&formatted, static_cast<int>(words.size()),
                                               words.data(), lengths.data());
    const std::unique_ptr<char, void (*)(char*)> owner(formatted, redisFreeCommand);
    if (length < 0) throw std::bad_alloc();
    bytes.append(formatted, length);
  }
  return bytes;
}

// Turns a connection's bytes into replies.
class ReplyReader {
 public:
  ReplyReader() : functions_(*reader_->fn) {
    // hiredis would allocate whatever length a list claims.
    functions_.createArray = [](const redisReadTask*, auto) -> void* { return nullptr; };
    reader_->fn = &functions_;
  }
  ReplyReader(const ReplyReader&) = delete;
  ReplyReader& operator=(const ReplyReader&) = delete;
  ~ReplyReader() { redisReaderFree(reader_); }

  void Feed(const char* bytes, size_t count) { redisReaderFeed(reader_, bytes, count); }
  size_t unread_bytes() const { return reader_->len - reader_->pos; }

  // Nothing if it needs more bytes.
  absl::StatusOr<std::optional<RedisReply>> Next() {
    void* raw = nullptr;
    if (redisReaderGetReply(reader_, &raw) != REDIS_OK) {
      return absl::UnavailableError("what answers there does not speak as Redis does");
    }
    if (!raw) return std::nullopt;
    const std::unique_ptr<redisReply, void (*)(void*)> reply(static_cast<redisReply*>(raw),
                                                             freeReplyObject);
    using Kind = RedisReply::Kind;
    if (reply->type == REDIS_REPLY_NIL) return RedisReply{Kind::kNil};
    if (!reply->str) return RedisReply{Kind::kNumber};
    return RedisReply{reply->type == REDIS_REPLY_ERROR ? Kind::kError : Kind::kText,
                      {reply->str, reply->len}};
  }

 private:
  redisReader* const reader_ = redisReaderCreate();
  redisReplyObjectFunctions functions_;
};

// Its handlers keep it alive, and do nothing once the link has let go of it.
struct Connection {
  explicit Connection(asio::io_context& context) : resolver(context), socket(context) {}

  tcp::resolver resolver;
  tcp::socket socket;
  std::optional<asio::ssl::stream<tcp::socket&>> tls;
  ReplyReader reader;
  std::array<char, 64 << 10> incoming{};
  // Not empty while it is being written.
  std::string outgoing;
  bool connected = false;
  bool logged_in = false;
  // It has come to lead to a replica, so the name may now stand for another server.
  bool demoted = false;
};

struct Exchange {
  explicit Exchange(asio::io_context& context) : timer(context) {}

  // Empty once the connection has them.
  std::string bytes;
  size_t commands = 0;
  std::chrono::nanoseconds limit{};
  asio::steady_timer timer;
  std::vector<RedisReply> replies;
  // Empty once its time has passed. Its replies must still be read.
  RedisLink::Done done;
};

}  // namespace

class RedisLink::Impl {
 public:
  Impl(asio::io_context& context, Server& server, size_t window, size_t max_reply_bytes)
      : context_(context),
        address_(server.address),
        tls_(server.tls),
        window_(window),
        max_reply_bytes_(max_reply_bytes) {}

  void Send(const std::vector<Command>& commands, std::chrono::nanoseconds limit, Done done) {
    backlog_.push_back(NewExchange(commands, std::move(done)));
    backlog_.back()->limit = limit;
    Advance();
  }

  void Reset(const absl::Status& why) {
    if (const auto connection = std::exchange(connection_, nullptr)) {
      error_code ignored;
      connection->resolver.cancel();
      std::ignore = connection->socket.close(ignored);
    }
    Queue failed = std::exchange(under_way_, {});
    std::ranges::move(std::exchange(backlog_, {}), std::back_inserter(failed));
    for (const auto& exchange : failed) End(*exchange, why);
  }

 private:
  using Queue = std::deque<std::shared_ptr<Exchange>>;

  std::shared_ptr<Exchange> NewExchange(const std::vector<Command>& commands, Done done) {
    auto exchange = std::make_shared<Exchange>(context_);
    exchange->bytes = Format(commands);
    exchange->commands = commands.size();
    exchange->done = std::move(done);
    return exchange;
  }

  static void End(Exchange& exchange, absl::StatusOr<std::vector<RedisReply>> result) {
    exchange.timer.cancel();
    if (const Done done = std::exchange(exchange.done, nullptr)) done(std::move(result));
  }

  // A handler for a step of the present connection.
  template <class Then>
  auto Step(const char* what, Then then) {
    return [this, what, then, connection = connection_](const error_code& error,
                                                        const auto&... results) {
      if (connection != connection_) return;
      if (!error) {
        then(results...);
      } else {
        Reset(absl::UnavailableError(fmt::format("{}: {}", what, error.message())));
      }
    };
  }

  void Advance() {
    auto timed = static_cast<size_t>(
        std::ranges::count_if(under_way_, [](const auto& one) { return one->done != nullptr; }));
    for (; !backlog_.empty() && timed < window_; ++timed, backlog_.pop_front()) {
      const std::shared_ptr<Exchange>& exchange = under_way_.emplace_back(backlog_.front());
      exchange->timer.expires_after(exchange->limit);
      exchange->timer.async_wait([this, exchange](error_code) { Expire(*exchange); });
    }
    if (connection_) {
      Write();
    } else if (!under_way_.empty()) {
      Connect();
    }
  }

  void Expire(Exchange& exchange) {
    if (!exchange.done) return;
    const absl::Status late = absl::DeadlineExceededError(
        fmt::format("no answer within {}", FormatDuration(exchange.limit)));
    const Queue behind = std::exchange(backlog_, {});
    End(exchange, late);
    for (const auto& other : behind) End(*other, late);
  }

  void Connect() {
    connection_ = std::make_shared<Connection>(context_);
    connection_->resolver.async_resolve(
        address_.host, std::to_string(address_.port), tcp::resolver::numeric_service,
        Step("cannot find the host", [this](const tcp::resolver::results_type& found) {
          asio::async_connect(connection_->socket, found,
                              Step("cannot connect", [this](const auto&) { OnConnected(); }));
        }));
  }

  void OnConnected() {
    const int fd = connection_->socket.native_handle();
    const int on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &kKeepAliveSeconds, sizeof kKeepAliveSeconds);
    if (!address_.tls) {
      LogIn();
    } else if (const absl::Status prepared = PrepareTls(); !prepared.ok()) {
      Reset(prepared);
    } else {
      connection_->tls->async_handshake(asio::ssl::stream_base::client,
                                        Step("the TLS handshake failed", [this] { LogIn(); }));
    }
  }

  absl::Status PrepareTls() {
    KCD_RETURN_IF_ERROR(tls_.status());
    SSL* session = connection_->tls.emplace(connection_->socket, *tls_).native_handle();
    const char* host = address_.host.c_str();
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host) == 1 ||
        (SSL_set1_host(session, host) == 1 && SSL_set_tlsext_host_name(session, host) == 1)) {
      return absl::OkStatus();
    }
    return absl::UnavailableError("no certificate can name that host");
  }

  // Nothing else is sent before it is answered, or that might run as another user or in another
  // database.
  void LogIn() {
    std::vector<Command> commands;
    if (!address_.user.empty()) {
      commands.push_back({"AUTH", address_.user, address_.password});
    } else if (!address_.password.empty()) {
      commands.push_back({"AUTH", address_.password});
    }
    const std::string database = std::to_string(address_.database);
    if (address_.database != 0) commands.push_back({"SELECT", database});
    connection_->connected = true;
    connection_->logged_in = commands.empty();
    if (!commands.empty()) {
      under_way_.push_front(NewExchange(commands, [this](const auto& replies) {
        if (replies.ok()) OnLoggedIn(*replies);
      }));
    }
    Read();
    Write();
  }

  void OnLoggedIn(const std::vector<RedisReply>& replies) {
    const auto refusal = std::ranges::find(replies, RedisReply::Kind::kError, &RedisReply::kind);
    if (refusal == replies.end()) {
      connection_->logged_in = true;
    } else if (address_.database != 0 && refusal + 1 == replies.end()) {
      Reset(FailedPrecondition("cannot select the database: {}", Quoted(refusal->text)));
    } else {
      // The server's own words may repeat the command.
      Reset(absl::PermissionDeniedError("it refuses the log-in; check the user and the password"));
    }
  }

  void Write() {
    Connection& connection = *connection_;
    if (!connection.connected || !connection.outgoing.empty()) return;
    for (const auto& exchange : under_way_) {
      connection.outgoing += std::exchange(exchange->bytes, {});
      if (!connection.logged_in) break;
    }
    if (connection.outgoing.empty()) return;
    const auto written = Step("the connection broke", [this](size_t) {
      std::string().swap(connection_->outgoing);
      Write();
    });
    if (connection.tls) {
      asio::async_write(*connection.tls, asio::buffer(connection.outgoing), written);
    } else {
      asio::async_write(connection.socket, asio::buffer(connection.outgoing), written);
    }
  }

  // It always reads, so a server that goes away is noticed before it is needed.
  void Read() {
    Connection& connection = *connection_;
    const auto read = Step("the connection broke", [this](size_t count) { OnBytes(count); });
    if (connection.tls) {
      connection.tls->async_read_some(asio::buffer(connection.incoming), read);
    } else {
      connection.socket.async_read_some(asio::buffer(connection.incoming), read);
    }
  }

  void OnBytes(size_t count) {
    const std::shared_ptr<Connection> connection = connection_;
    connection->reader.Feed(connection->incoming.data(), count);
    const absl::Status status = TakeReplies(*connection);
    if (connection.get() != connection_.get()) return;
    if (!status.ok() || (connection->demoted && under_way_.empty() && backlog_.empty())) {
      Reset(status);
      return;
    }
    Read();
    Advance();
  }

  absl::Status TakeReplies(Connection& connection) {
    // What hears of a reply may reset the link.
    while (&connection == connection_.get()) {
      KCD_ASSIGN_OR_RETURN(std::optional<RedisReply> reply, connection.reader.Next());
      if (!reply) break;
      if (under_way_.empty() || !under_way_.front()->bytes.empty()) {
        return absl::UnavailableError("it answers what was not asked");
      }
      connection.demoted |=
          reply->kind == RedisReply::Kind::kError && reply->text.starts_with("READONLY");
      const std::shared_ptr<Exchange> exchange = under_way_.front();
      exchange->replies.push_back(*std::move(reply));
      if (exchange->replies.size() < exchange->commands) continue;
      under_way_.pop_front();
      End(*exchange, std::move(exchange->replies));
    }
    if (connection.reader.unread_bytes() <= max_reply_bytes_) return absl::OkStatus();
    return DataLoss("it sends a reply of more than {}", FormatSize(max_reply_bytes_));
  }

  asio::io_context& context_;
  const RedisAddress& address_;
  absl::StatusOr<asio::ssl::context>& tls_;
  const size_t window_;
  const size_t max_reply_bytes_;
  std::shared_ptr<Connection> connection_;
  // Oldest first.
  Queue under_way_;
  Queue backlog_;
};

RedisLink::RedisLink(RedisThread& thread, size_t window, size_t max_reply_bytes)
    : impl_(std::make_unique<Impl>(thread.impl_->context, thread.impl_->server, window,
                                   max_reply_bytes)) {}
RedisLink::~RedisLink() = default;

void RedisLink::Send(const std::vector<Command>& commands, std::chrono::nanoseconds limit,
                     Done done) {
  impl_->Send(commands, limit, std::move(done));
}

void RedisLink::Reset(const absl::Status& why) { impl_->Reset(why); }

}  // namespace kcd
